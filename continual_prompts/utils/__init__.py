"""Settings, devices, processes and other helpers that know nothing of models."""
