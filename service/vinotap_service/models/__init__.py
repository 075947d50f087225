"""Finds, converts, compiles and runs models. The only package that imports OpenVINO."""

from vinotap_service.isolation import forbid_usage_statistics

forbid_usage_statistics()  # here, so that no way of reaching OpenVINO can skip it
