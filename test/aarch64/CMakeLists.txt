backplane_add_script("aarch64: emulated processors" "${Python3_EXECUTABLE}" emulated_test.py)
set_tests_properties("aarch64: emulated processors" PROPERTIES TIMEOUT 3600)
