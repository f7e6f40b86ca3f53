"""From a problem to its plan: choosing a config by a cost model or a user's table, and loading its launches."""

from .cache import PlanCache, forget_plans
from .heuristics import ranked_configs
from .plan import Plan, forced, plan_for, plan_with, recording
from .warming import compile_plans
