"""The methods that the two papers compare against. Each is one module, with any variant of it."""

from .attriclip import AttriCLIPConfig
from .coda_prompt import CodaPromptConfig
from .convprompt import ConvPromptConfig
from .coop import CoOpConfig
from .cprompt import CPromptConfig
from .dualprompt import DualPromptConfig, DualPromptPGPConfig
from .hide_prompt import HiDePromptConfig
from .l2p import L2PConfig
from .ranpac import RanPACConfig
from .simplecil import SimpleCILConfig
from .zero_shot import ZeroShotCLIPConfig
