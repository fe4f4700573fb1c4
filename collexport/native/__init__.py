"""The C++ dispatcher kernel, and the code that compiles and finds it with the standard library alone."""
