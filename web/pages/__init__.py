"""The dashboard's routes, a module for each subject."""

from fastapi import FastAPI

from warptune.web.assets import add_assets
from warptune.web.backend import Backend
from warptune.web.pages import compare, importance, jobs, kernels, new_job, overview, results


def add_pages(app: FastAPI, operations: Backend) -> None:
    app.state.backend = operations
    # `/jobs/new` must come before `/jobs/{job_id}`.
    for module in (overview, new_job, jobs, importance, results, kernels, compare):
        app.include_router(module.router)
    add_assets(app)
