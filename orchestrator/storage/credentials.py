"""The launching command's credentials, for nodes that have none of their own.

They travel through the object store, because Ray logs a runtime environment and shows it on the dashboard.
"""

import os
from collections.abc import Mapping

# A node that has a group's first variable keeps the whole group as it is.
_GROUPS = (
    ("HF_TOKEN",),
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    ("AWS_DEFAULT_REGION", "AWS_REGION"),
    ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"),
    ("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"),
)


class Credentials:
    """Not a dataclass, whose fields Ray Data would copy into its metadata."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = values or {}

    def __repr__(self) -> str:
        return "Credentials()"

    @staticmethod
    def of_this_process() -> "Credentials":
        from huggingface_hub import get_token

        values = {name: os.environ[name] for group in _GROUPS for name in group if os.environ.get(name)}
        token = get_token()  # also one that `hf auth login` saved
        return Credentials(values | ({"HF_TOKEN": token} if token else {}))

    def adopt(self) -> None:
        for group in _GROUPS:
            if not os.environ.get(group[0]):
                os.environ.update({name: self.values[name] for name in group if name in self.values})
