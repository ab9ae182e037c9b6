"""The training loop."""

from ppo.runs.entry import ChooseMethod, open_session
from ppo.runs.opening import Options, Request
from ppo.runs.run import Run


def train_run(request: Request, options: Options, method_for: ChooseMethod) -> Run:
    """The environments feed a rollout, and PPO learns from it, until the run ends.

    The session does all that isn't learning: the folder, signals, callbacks and saving.
    """
    with open_session(request, options, method_for) as session:
        # torch loads only after the workers have started.
        from ppo.algorithm.rollout import collect_trajectories

        run, config = session.run, session.run.config
        while run.status == "running":
            with session.interruptible():
                rollout = collect_trajectories(
                    run.envs,
                    run.policy,
                    config.rollout_length,
                    engine=config.engine,
                    noise_correlation=config.noise_correlation,
                    info_keys=config.info_keys,
                    compiler=getattr(run.learner, "compiler", None),
                )
            session.after_rollout(rollout)
            metrics = run.learner.update(rollout, progress=run.steps / run.total_steps)
            session.after_update(metrics)
            del rollout  # two rollouts of images may not fit in memory
    return run
