"""A recipe as frozen, typed records. docs/recipes.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
# A member's name becomes a file's name.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
Enhancement = Literal["fuzzy_colour", "stacked", "hybrid_contrast", "binarise"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Data(Record):
    size: Annotated[int, Field(ge=32, le=1024)] = 224
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.1
    test: Annotated[float, Field(gt=0, lt=1)] = 0.15
    classes: dict[str, str] = {}
    against_rest: str = ""
    skip_unreadable: bool = False
    keep_copies_together: bool = True
    enhance: tuple[Enhancement, ...] = ()

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on")
        return self


class Augment(Record):
    mirror: bool = False
    flip: bool = False
    quarter_turns: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    shear: Annotated[float, Field(ge=0, le=45)] = 0.0
    zoom: Fraction = 0.0
    shift: Fraction = 0.0
    brightness: Fraction = 0.0
    views: Size = 2

    @property
    def active(self) -> bool:
        return any(value for key, value in self if key != "views")


class Train(Record):
    epochs: Size = 20
    batch_size: Size = 32
    pretrained: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    optimiser: Literal["adam", "nadam", "rmsprop", "sgd"] = "adam"
    learning_rate: Rate = 1e-3
    backbone_learning_rate: Rate = 1e-4
    schedule: Literal["constant", "cosine", "plateau"] = "constant"
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    label_smoothing: Fraction = 0.0
    patience: Count = 0
    balance: Literal["weights", "sample", "none"] = "weights"
    batch_norm: Literal["auto", "stored", "batch"] = "auto"
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0


class Head(Record):
    kind: str = "standard"
    options: dict[str, Any] = {}
    grid: Count = 0
    standardise: bool = False
    convlstm: Count = 0
    kernel_sizes: Annotated[tuple[Size, ...], Field(min_length=1)] = (1,)
    steps: Size = 1
    peepholes: bool = False
    se_ratio: Count = 0
    readout: Literal["average", "flatten", "lstm"] = "average"
    lstm: Size = 64
    dropout: Fraction = 0.0
    dense: tuple[Size, ...] = ()


class Selection(Record):
    classifier: Literal["quadratic_svm", "cubic_svm", "gaussian_svm", "network"] = "quadratic_svm"
    moths: Annotated[int, Field(ge=2)] = 20
    iterations: Count = 100
    threshold: Fraction = 0.4


class Member(Record):
    """A backbone with a head, or a classifier on other members (`inputs`)."""

    backbone: str = ""
    stage: str = ""
    tune: str = "none"
    weights: str = ""
    inputs: tuple[str, ...] = ()
    join: Literal["scores", "features"] = "features"
    selection: Selection | None = None
    # The keys in which this member's head differs from the recipe's.
    head: dict[str, Any] = {}

    @model_validator(mode="after")
    def _has_one_kind_of_input(self) -> Self:
        if bool(self.backbone) == bool(self.inputs):
            raise ValueError("a member needs either a backbone or inputs")
        if self.inputs and (self.stage or self.weights or self.tune != "none"):
            raise ValueError("stage, tune and weights belong to a member with a backbone")
        if self.selection and not self.inputs:
            raise ValueError("selection belongs to a member with inputs")
        return self


class Fusion(Record):
    rule: str = "sugeno"
    compare: tuple[str, ...] = ("sugeno", "choquet", "mean", "weighted_mean", "majority_vote")
    members: tuple[str, ...] = ()


class Evaluation(Record):
    protocol: Literal["holdout", "folds", "sources"] = "holdout"
    folds: Annotated[int, Field(ge=2)] = 5


class Recipe(Record):
    description: str = ""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    plugins: tuple[str, ...] = ()
    data: Data = Field(default_factory=Data)
    augment: Augment = Field(default_factory=Augment)
    train: Train = Field(default_factory=Train)
    head: Head = Field(default_factory=Head)
    members: Annotated[dict[Name, Member], Field(min_length=1)]
    fusion: Fusion = Field(default_factory=Fusion)
    evaluation: Evaluation = Field(default_factory=Evaluation)

    def head_of(self, member: str) -> Head:
        return Head.model_validate({**dict(self.head), **self.members[member].head})

    @property
    def fused_members(self) -> tuple[str, ...]:
        return self.fusion.members or tuple(self.members)

    @property
    def rules(self) -> tuple[str, ...]:
        """The model's own rule first. The mean is always there to compare it with."""
        return tuple(dict.fromkeys((self.fusion.rule, *self.fusion.compare, "mean")))

    @model_validator(mode="after")
    def _names_are_members(self) -> Self:
        names = list(self.members)
        if len({name.lower() for name in names}) < len(names):
            raise ValueError("members' names must differ in more than letter case")
        for position, (name, member) in enumerate(self.members.items()):
            if unknown := set(member.inputs) - set(names[:position]):
                raise ValueError(f"members.{name}.inputs: {min(unknown)!r} is no earlier member")
        if unknown := set(self.fusion.members) - set(names):
            raise ValueError(f"fusion.members: {min(unknown)!r} is no member")
        return self
