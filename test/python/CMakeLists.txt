backplane_add_script("python: the wheel, in a fresh environment" "${Python3_EXECUTABLE}" wheel_test.py)
