"""The host's services. For files use `open`; `print` also reaches the run's log."""

from ._services import services


def debug(message: str) -> None:
    """Logs a detail for the plugin's author."""
    services.log("debug", message)


def info(message: str) -> None:
    """Logs something that the user should know."""
    services.log("info", message)


def warn(message: str) -> None:
    """Logs something that the user should look into."""
    services.log("warn", message)


def progress() -> None:
    """Restarts the `limits.plugin_call` clock: long work is under way, not stuck."""
    services.progress()


def keep(name: str, contents: bytes) -> None:
    """Asks the host to keep a file in the run folder, under `kept/<plugin>/<name>`."""
    services.keep(name, contents)


def micro_batches() -> list[int]:
    """For a sampler: the sizes of the pieces in which the loss gets a full step's samples."""
    return services.micro_batches()
