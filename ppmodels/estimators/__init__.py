"""scikit-learn estimators that fit any process."""
