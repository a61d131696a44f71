"""From a run's stored rows to `Audit` and `Certification`: statistics, verdict and gate."""
