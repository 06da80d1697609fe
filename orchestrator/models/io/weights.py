"""A part's weights, all of them. The libraries make up those that a file lacks, and say so only in their own logs."""

import re

from orchestrator.errors import JobError
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.types import ModelMixin, dtype
from orchestrator.text import count

UNREAD = re.compile(r"(model\.)?(lm_head|pooler|visual)\.")  # a language model gives only its states for text


def load_whole(files: ModelFiles, cls: type[ModelMixin], folder: str, precision: dtype) -> ModelMixin:
    module, loading = files.load(cls, folder, dtype=precision, output_loading_info=True)
    if missing := sorted(name for name in loading["missing_keys"] if not UNREAD.match(name)):
        raise JobError(
            f"The weights of {f'the {folder} of ' if folder else ''}{files} lack {count(len(missing), 'tensor')}, such "
            f"as {missing[0]}, which would be random. Restore them and their config.json, or download them again."
        )
    return module
