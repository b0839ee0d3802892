#!/usr/bin/env bash
# For cibuildwheel: with JZCH_CUDA=ON, installs CUDA's compiler in a manylinux_2_28 container.
set -euo pipefail
[ "${JZCH_CUDA:-}" = ON ] || exit 0

arch=$(uname -m | sed s/aarch64/sbsa/)
dnf config-manager --add-repo \
  "https://developer.download.nvidia.com/compute/cuda/repos/rhel8/$arch/cuda-rhel8.repo"
dnf install -y cuda-nvcc-13-0 cuda-cudart-devel-13-0 cuda-cccl-13-0
