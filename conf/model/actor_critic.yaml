_target_: tasks.models.policy.ActorCritic
width: 64
