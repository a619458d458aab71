"""Run a test with each ridge solver."""

import pytest

from skconv._heads import solver as ridge_solver


@pytest.fixture(params=["exact", "primal", "iterative"])
def solver(request, monkeypatch):
    if request.param == "primal":
        monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 140)
        monkeypatch.setattr(ridge_solver, "MAX_HELD_OUT_RATIO", 15)
    if request.param == "iterative":
        monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 100)
        monkeypatch.setattr(ridge_solver, "MAX_PRIMAL_COLUMNS", 0)
        monkeypatch.setattr(ridge_solver, "PRECONDITIONER_RANK", 20)
    return request.param
