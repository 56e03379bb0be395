"""`submit`, `status`, `logs` and `stop`. A config finds its job by its `cluster` section and its `output`."""

from contextlib import suppress
from dataclasses import replace

from distrec.cluster.submission.jobs import JobStatus, RemoteJob, Verb
from distrec.cluster.submission.jobs_api import JobsApiJob
from distrec.cluster.submission.kubernetes_jobs import KubernetesJob
from distrec.cluster.submission.manifests import Manifests
from distrec.cluster.submission.remote_config import refuse_unseen_paths
from distrec.config import Config, ConfigLike, load_config
from distrec.config.yaml_text import as_yaml
from distrec.console import progress_display
from distrec.errors import InputError
from distrec.progress import Note


def submit(
    config: ConfigLike, *overrides: str, verb: Verb = "train", detach: bool = False, quiet: bool = False
) -> JobStatus:
    """Run `verb` on the config's cluster, and follow it to its end. Called again, it joins or resumes it.

    With `detach` it returns once the job is submitted, which is after any preparation on Spark.
    """
    checked = _checked(load_config(config, overrides), verb)
    *preparation, job = _jobs(checked, verb)
    with progress_display(quiet) as observe:
        for spark in preparation:
            if not job.would_run(job.status()) or _is_prepared(checked):
                break
            spark.start(observe)
            if (status := spark.follow(observe)).state != "succeeded":
                return status
            observe(Note(str(status)))
            spark.forget()
        job.start(observe)
        return _latest([job])[1] if detach else job.follow(observe)


def dry_run(config: ConfigLike, *overrides: str, verb: Verb = "train") -> str:
    """What `submit` would send, as YAML. It contacts nothing."""
    jobs = _jobs(_checked(load_config(config, overrides), verb), verb)
    return as_yaml([own for job in jobs for own in job.objects()])


def status(config: ConfigLike, *overrides: str) -> JobStatus:
    return _latest(_jobs(load_config(config, overrides)))[1]


def logs(config: ConfigLike, *overrides: str) -> str:
    """So far."""
    return _latest(_jobs(load_config(config, overrides)))[0].new_log()


def follow(config: ConfigLike, *overrides: str, quiet: bool = False) -> JobStatus:
    with progress_display(quiet) as observe:
        return _latest(_jobs(load_config(config, overrides)))[0].follow(observe)


def stop(config: ConfigLike, *overrides: str) -> JobStatus:
    """Returns once nothing of it runs. A job that has already ended is removed."""
    job, found = _latest(_jobs(load_config(config, overrides)))
    if found.has_ended:
        job.forget()
        return replace(found, detail="It has been removed")
    job.stop()
    return job.status() or JobStatus(job.name, "stopped", exit_status=1)


def _jobs(config: Config, verb: Verb = "train") -> list[RemoteJob]:
    """In their order."""
    if kubernetes := config.cluster.kubernetes:
        manifests = Manifests(config, verb)
        stages = [manifests.preparation(), manifests.ray()] if manifests.spark else [manifests.ray()]
        return [KubernetesJob(stage, kubernetes.context) for stage in stages]
    if not config.cluster.has_jobs_api:
        raise InputError(
            "cluster: give address, the URL of a Ray cluster's dashboard, as in http://head:8265; "
            "or kubernetes.image."
        )
    return [JobsApiJob(config, verb)]


def _latest(jobs: list[RemoteJob]) -> tuple[RemoteJob, JobStatus]:
    """The first that exists, since a preparation is removed once it has succeeded."""
    if found := next(((job, status) for job in jobs if (status := job.status())), None):
        return found
    raise InputError(
        f"There is no job {jobs[-1].name}. Give the config and the overrides that were submitted."
    )


def _checked(config: Config, verb: Verb) -> Config:
    """What would fail on the cluster should fail now."""
    from distrec.tuning.entries import check_for  # it brings in torch

    if verb not in ("train", "tune", "compare"):
        raise InputError(f"The verb must be train, tune or compare, not {verb}.")
    if kubernetes := config.cluster.kubernetes:
        volume = kubernetes.volume.path if kubernetes.volume else None
        remedy = f"or a path in {volume}" if volume else "or set cluster.kubernetes.volume"
        refuse_unseen_paths(config, volume, f"Use an s3:// URL, {remedy}.")
        Manifests(config, verb).refuse_what_cannot_run()
    else:
        refuse_unseen_paths(
            config, "/", "Use an s3:// URL, or an absolute path on a disk that its nodes share."
        )
    check_for(verb, config)
    return config


def _is_prepared(config: Config) -> bool:
    """As far as this machine can tell. If it cannot, Spark looks for itself."""
    from distrec.models.registry import with_model_defaults
    from distrec.pipeline import cache_of
    from distrec.preprocess.recipe import Recipe
    from distrec.run_folder import RunFolder
    from distrec.storage import S3Path, locate

    with suppress(OSError, InputError):
        cache = cache_of(config, RunFolder(locate(config.output)))
        recipes = (recipe := Recipe.of(with_model_defaults(config))), recipe.for_refit(config)
        return isinstance(cache, S3Path) and all(r.find_prepared_directory(cache) for r in recipes if r)
    return False
