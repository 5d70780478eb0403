"""GPT-2, the Llama family and ResNet, loaded from Hugging Face or from a folder.

Start with `load`. Generate text with `Tokenizer` and `Generator`, and classify images with
`Classifier`.
"""

from typing import TYPE_CHECKING

from polytape.plugin import lazy_exports

if TYPE_CHECKING:
    from polytape_models._api import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_exports(__name__, "_api")
