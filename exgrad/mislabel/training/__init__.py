"""The small model that the detector trains: choosing it, training it, and saving the run."""
