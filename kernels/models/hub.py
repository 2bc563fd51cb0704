"""A model's config files from the Hugging Face Hub, through its standard client and cache."""

import importlib.util
import re
from pathlib import Path

from warptune.errors import InvalidInput

EXTRA = "pip install 'warptune[transformers]'"
_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def is_hub_name(text: str) -> bool:
    """`owner/model`, perhaps with `@revision`. A JSON file's name is a mistyped path, and is not sent anywhere."""
    return bool(_NAME.fullmatch(text)) and not text.lower().endswith((".json", ".json.gz"))


def download(name: str, file: str, required: bool = True) -> Path | None:
    """Where the file lies in the cache. The client's variables hold, such as `HF_TOKEN` and `HF_HUB_OFFLINE`."""
    missing = f"there is no file {name}"
    if importlib.util.find_spec("huggingface_hub") is None:
        raise InvalidInput(f"{missing}. To look for it on the Hugging Face Hub, {EXTRA}", "model")
    import httpx
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except errors.GatedRepoError:
        reason = "its model on the Hub is gated. Accept its terms there, then run `hf auth login` or set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "the Hub has no such model. For a private one, run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"{repository} has no revision {revision} on the Hub"
    except errors.EntryNotFoundError as error:
        if not required:
            return None
        reason = f"its repository on the Hub has no {file}"
        if isinstance(error, errors.LocalEntryNotFoundError):
            cause = str(error.__cause__ or "").strip().partition("\n")[0] or "it is offline"
            reason = f"it is not in the Hub's cache, and the Hub gave no answer: {cause}"
    except (OSError, ValueError, httpx.HTTPError) as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"the Hub did not give its {file}: {first_line}"
    raise InvalidInput(f"{missing}, and {reason}", "model")
