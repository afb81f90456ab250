"""The atlas, the estimators, the detectors and the comparison of samples."""
