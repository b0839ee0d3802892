#include "cuda/backend.h"

JZCH_DEFINE_LIBRARY(jzch::cuda::Backend)
