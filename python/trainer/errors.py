"""What the package raises."""


class TrainerError(Exception):
    """Any of the others."""


class ConfigError(TrainerError):
    """The config, the data or the run folder was refused before training."""


class CaptureError(ConfigError):
    """The model cannot be captured, or its graph does not compute what PyTorch does."""


class TrainingError(TrainerError):
    """A fault ended the run. It has a checkpoint, and the same call resumes it."""


class Stopped(TrainerError):
    """A signal stopped the run. It has a checkpoint, and the same call resumes it."""
