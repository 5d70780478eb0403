"""The package's public names, which are imported on first use."""

from polytape_models._chat import ChatPrompt
from polytape_models._classifier import Classifier, Prediction
from polytape_models._folder import ModelError
from polytape_models._generator import Generator
from polytape_models._gpt2 import GPT2, GPT2Config
from polytape_models._images import Preprocessing
from polytape_models._language import Cache, LanguageModel
from polytape_models._llama import Llama, LlamaConfig
from polytape_models._load import load
from polytape_models._resnet import ResNet, ResNetConfig
from polytape_models._tokenizer import Tokenizer

__all__ = [
    "GPT2",
    "Cache",
    "ChatPrompt",
    "Classifier",
    "GPT2Config",
    "Generator",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "ModelError",
    "Prediction",
    "Preprocessing",
    "ResNet",
    "ResNetConfig",
    "Tokenizer",
    "load",
]
