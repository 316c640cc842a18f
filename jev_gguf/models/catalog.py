"""The catalog of OneJev models, which users can specify by a short name such as `OneJev1.6:0.8b`."""

from dataclasses import dataclass

from jev_gguf.errors import ModelError
from jev_gguf.models.filenames import DEFAULT_QUANT

FAMILY = "OneJev1.6"
FALLBACK_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELSCOPE_NAMES = {"verdict-models/OneJev1.6": "sgyaqing/OneJev1.6"}


@dataclass(frozen=True)
class Variant:
    """One size of a OneJev model. Its hyperparameters let `jev-gguf fit` estimate memory before any download."""

    size: str
    parameter_count: int
    layer_count: int
    hidden_size: int
    feed_forward_size: int
    head_count: int  # attention query heads
    kv_head_count: int
    value_head_count: int  # of the linear-attention layers
    has_tied_embeddings: bool
    vision_encoder_dimensions: tuple[int, int, int]  # layer count, hidden size, feed-forward size
    family: str = FAMILY
    architecture: str = "qwen35"
    publisher: str = "mradermacher"  # the hub account that owns `gguf_repo`
    imatrix_quants: tuple[str, ...] = ()  # published quants that need an importance matrix, which the converter lacks
    has_decision_config: bool = False  # its prompt template is in its checkpoint's decision_config.json

    @property
    def name(self) -> str:
        return f"{self.family}:{self.size.lower()}"

    @property
    def display_name(self) -> str:
        return f"{self.family}-{self.size}"

    @property
    def checkpoint_repo(self) -> str:
        return f"OmniJev/{self.display_name}"

    @property
    def gguf_repo(self) -> str:
        """The GGUF repository that OneJev's authors recommend, which may not exist for every size."""
        return f"{self.publisher}/{self.display_name}-GGUF"

    @property
    def summary(self) -> str:
        # Q8_0 stores 32 weights in 34 bytes.
        return f"{self.parameter_count / 1e9:.1f}B parameters, {self.parameter_count * 34 / 32e9:.1f} GB at Q8_0"


VARIANTS = (
    Variant("0.8B", 852_985_920, 24, 1024, 3584, 8, 2, 16, True, (12, 768, 3072)),
    Variant("4B", 4_539_265_536, 32, 2560, 9216, 16, 4, 32, True, (24, 1024, 4096)),
    Variant("9B", 9_409_813_744, 32, 4096, 12288, 16, 4, 32, False, (27, 1152, 4304)),
    Variant("27B", 27_356_728_560, 64, 5120, 17408, 24, 4, 48, False, (27, 1152, 4304)),
)
DEFAULT_VARIANT = VARIANTS[0]
GEMMA_VARIANT = Variant(
    *("31B", 31_273_089_132, 60, 5376, 21504, 32, 16, 0, True, (27, 1152, 4304)),
    family="OneJev1.7g",
    architecture="gemma4",
    publisher="OmniJev",
    imatrix_quants=("IQ3_M",),
    has_decision_config=True,
)
ALL_VARIANTS = (*VARIANTS, GEMMA_VARIANT)


def find_variant(family: str, tag: str) -> Variant | None:
    """Return the variant `family:tag`, or None if `family` is not OneJev. Raise if `tag` is empty or unknown."""
    family_variants = [variant for variant in ALL_VARIANTS if family.lower() in (variant.family.lower(), "onejev")]
    if not family_variants:
        return None
    for variant in family_variants:
        if variant.name.lower() == f"{family}:{tag}".lower():
            return variant
    choices = ", ".join(f"{variant.name} ({variant.summary})" for variant in family_variants)
    error_message = f"{family}:{tag} is not a known model" if tag else f"{family} is a family of models"
    raise ModelError(f"{error_message}; choose one of {choices}")


def find_variant_by_size(tag: str) -> Variant | None:
    return next((variant for variant in VARIANTS if variant.size.lower() == tag.lower()), None)


def get_hub_repo(repo: str, modelscope: bool) -> str:
    return MODELSCOPE_NAMES.get(repo, repo) if modelscope else repo


def get_default_quant(repo: str) -> str:
    """Return the default conversion quant for `repo`. FALLBACK_MODEL gets F16: so small a model degrades at Q8_0."""
    return "F16" if repo.lower() == FALLBACK_MODEL.lower() else DEFAULT_QUANT
