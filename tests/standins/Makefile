# Run by ./build, which sets NVIDIA, OUT and SANITIZE.

OBJECTS := $(OUT)/objects
DRIVER := $(OUT)/libcuda.so.1
CUDNN_PARTS := graph ops cnn heuristic engines_precompiled engines_runtime_compiled
PARTS := $(OUT)/libnvrtc-builtins.so.13.0 $(CUDNN_PARTS:%=$(OUT)/libcudnn_%.so.9)
LIBRARIES := $(DRIVER) $(PARTS) \
	$(addprefix $(OUT)/,libnvrtc.so.13 libcublasLt.so.13 libcublas.so.13 libcudnn.so.9 libnccl.so.2)
objects_of = $(patsubst %.cpp,$(OBJECTS)/%.o,$(wildcard $(1)))

# No exceptions: a preloaded ASan cannot throw through a libstdc++ that was loaded after it.
ASAN := $(if $(SANITIZE),-fsanitize=address --param=asan-use-after-return=0 -g1)
FLAGS := -std=c++17 -Wall -Wextra -Werror -O1 -fPIC -fno-exceptions -ffp-contract=off $(ASAN) \
	-I. -Itoolkit $(foreach part,cu13 cudnn nccl,-isystem $(NVIDIA)/$(part)/include)

.PHONY: libraries check always
.DELETE_ON_ERROR:

libraries: $(LIBRARIES)

check: $(LIBRARIES) $(OBJECTS)/check
	LD_LIBRARY_PATH=$(OUT) $(OBJECTS)/check

$(DRIVER): $(call objects_of,driver/*.cpp)
$(PARTS): $(OBJECTS)/part.o
$(OUT)/libnvrtc.so.13: $(OBJECTS)/nvrtc.o $(DRIVER)
$(OUT)/libcublasLt.so.13: $(OBJECTS)/cublas_lt.o $(OBJECTS)/numbers.o $(DRIVER)
$(OUT)/libcublas.so.13: $(OBJECTS)/cublas.o $(OUT)/libcublasLt.so.13
$(OUT)/libcudnn.so.9: $(call objects_of,cudnn/*.cpp) $(OBJECTS)/numbers.o $(DRIVER)
$(OUT)/libnccl.so.2: $(call objects_of,nccl/*.cpp) $(DRIVER)

# Renamed into place, since a test may be loading the last build. As in NVIDIA's wheels, each
# looks beside itself for what it needs, but only after LD_LIBRARY_PATH.
$(LIBRARIES):
	c++ $(ASAN) -shared -Wl,-soname,$(@F),-z,nodelete,-z,defs,--no-as-needed \
		-Wl,--enable-new-dtags,-rpath,'$$ORIGIN' -o $@.new $^
	mv $@.new $@

$(OBJECTS)/check: $(call objects_of,selftest/*.cpp) $(LIBRARIES)
	c++ $(ASAN) -o $@ $^

$(OBJECTS)/nvrtc.o: emulate.h kernel.h
$(OBJECTS)/numbers.o: TUNING := -O3
$(call objects_of,selftest/*.cpp): TUNING := -O0
$(OBJECTS)/%.o: %.cpp Makefile $(OBJECTS)/flags
	mkdir -p $(@D)
	c++ $(FLAGS) $(TUNING) -MD -MP -c -o $@ $<

$(OBJECTS)/flags: always
	echo '$(FLAGS)' | cmp -s - $@ || echo '$(FLAGS)' > $@

-include $(wildcard $(OBJECTS)/*.d $(OBJECTS)/*/*.d)
