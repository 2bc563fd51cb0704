"""The dashboard's routes, a module for each subject."""

from fastapi import FastAPI

from warptune.web.assets import add_assets
from warptune.web.backend import Backend
from warptune.web.pages import compare, jobs, kernels, new_job, overview, parameters, reference, results, tokens


def add_pages(app: FastAPI, operations: Backend) -> None:
    app.state.backend = operations
    # `/jobs/new` must come before `/jobs/{job_id}`.
    for module in (overview, new_job, jobs, parameters, results, tokens, kernels, compare, reference):
        app.include_router(module.router)
    add_assets(app)
