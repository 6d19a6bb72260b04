"""An Atari 2600 emulator for CPU and CUDA that matches ale-py frame for frame on its ROMs."""
