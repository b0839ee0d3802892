"""Measurements that are not a race on one workload."""
