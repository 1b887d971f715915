"""Many runs: the runner, sweeps, searches and the workers that they run on."""

import warnings

# Importing Optuna in a notebook asks for widgets, which hcbm never uses.
warnings.filterwarnings("ignore", "IProgress not found")
