"""Plans: a problem and its config, turned into the launches that compute it."""

from .cache import PlanCache, forget_plans
from .plan import Plan, compile_plans
from .planner import forced, plan_for, plan_with, recording

__all__ = ["Plan", "PlanCache", "compile_plans", "forced", "forget_plans", "plan_for", "plan_with", "recording"]
