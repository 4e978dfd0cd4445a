# For the Makefile's build of llama-cpp-python. The bindings never load llama.cpp's library of
# command-line helpers, which is half of the compile time.
set(LLAMA_BUILD_COMMON OFF)
