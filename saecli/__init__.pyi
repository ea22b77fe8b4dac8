# The public API. Type checkers read this file, and so does lazy_loader at run time.

from .attacks.attack import attack as attack
from .attacks.catalogue import register_attack as register_attack
from .attacks.declaration import Attack as Attack
from .attacks.declaration import Recipe as Recipe
from .attacks.settings import AttackSettings as AttackSettings
from .attacks.universal import Term as Term
from .attacks.universal import Universal as Universal
from .data.dataset import ImageSet as ImageSet
from .data.loading import load_images as load_images
from .evaluation.result import Result as Result
from .evaluation.result import load_result as load_result
from .evaluation.settings import EvaluationSettings as EvaluationSettings
from .judge.gate import Gate as Gate
from .models.sequence import find_models as find_models
from .models.spec import ModelIO as ModelIO
from .perturbations.files import load_perturbation as load_perturbation
from .perturbations.patch import Patch as Patch
from .perturbations.per_image import PerImageAttack as PerImageAttack
from .perturbations.universal import Perturbation as Perturbation
from .report.result import write_html as write_html
from .workflows.audit.audit import audit as audit
from .workflows.audit.settings import AuditSettings as AuditSettings
from .workflows.evaluate import evaluate as evaluate
from .workflows.from_torch import from_torch as from_torch
from .workflows.public_methods import Distilling as Distilling
from .workflows.public_methods import Method as Method
from .workflows.public_methods import TaskData as TaskData
from .workflows.public_settings import Frozen as Frozen
from .workflows.public_settings import InputError as InputError
from .workflows.public_settings import Message as Message
from .workflows.public_settings import Progress as Progress
from .workflows.public_settings import TrainSettings as TrainSettings
from .workflows.public_settings import register_method as register_method
from .workflows.retrain.retrain import harden as harden
from .workflows.retrain.retrain import update as update
from .workflows.retrain.settings import HardenSettings as HardenSettings
from .workflows.sweep.sweep import sweep as sweep
from .workflows.training import export as export
from .workflows.training import train_cil as train_cil

__all__: list[str]
