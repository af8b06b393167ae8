"""Real model families from tiny random configurations. Each builder returns a model and its losses on ragged inputs."""
