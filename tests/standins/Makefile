# Run by ./build, which sets NVIDIA, OUT and SANITIZE.

OBJECTS := $(OUT)/objects
LIBRARIES := $(addprefix $(OUT)/,libcuda.so libnvrtc.so libcublas.so libcudnn.so libnccl.so.2)
objects_of = $(patsubst %.cpp,$(OBJECTS)/%.o,$(wildcard $(1)))

# No exceptions: a preloaded ASan cannot throw through a libstdc++ that was loaded after it.
ASAN := $(if $(SANITIZE),-fsanitize=address --param=asan-use-after-return=0 -g1)
FLAGS := -std=c++17 -Wall -Wextra -Werror -O1 -fPIC -fno-exceptions -ffp-contract=off $(ASAN) \
	-I. -Itoolkit $(foreach part,cu13 cudnn nccl,-isystem $(NVIDIA)/$(part)/include)

.PHONY: libraries check always
.DELETE_ON_ERROR:

libraries: $(LIBRARIES)

check: $(LIBRARIES) $(OBJECTS)/selftest
	LD_LIBRARY_PATH=$(OUT) $(OBJECTS)/selftest

$(OUT)/libcuda.so: $(call objects_of,driver/*.cpp)
$(OUT)/libnvrtc.so: $(OBJECTS)/nvrtc.o $(OUT)/libcuda.so
$(OUT)/libcublas.so: $(OBJECTS)/cublas.o $(OBJECTS)/numbers.o $(OUT)/libcuda.so
$(OUT)/libcudnn.so: $(OBJECTS)/cudnn.o $(OBJECTS)/numbers.o $(OUT)/libcuda.so
$(OUT)/libnccl.so.2: $(call objects_of,nccl/*.cpp) $(OUT)/libcuda.so

# Renamed into place, since a test may be loading the last build.
$(LIBRARIES):
	c++ $(ASAN) -shared -Wl,-soname,$(@F),-z,nodelete,-z,defs -o $@.new $^
	mv $@.new $@

$(OBJECTS)/selftest: $(OBJECTS)/selftest.o $(LIBRARIES)
	c++ $(ASAN) -o $@ $^

$(OBJECTS)/nvrtc.o: emulate.h kernel.h
$(OBJECTS)/numbers.o: TUNING := -O3
$(OBJECTS)/selftest.o: TUNING := -O0
$(OBJECTS)/%.o: %.cpp Makefile $(OBJECTS)/flags
	mkdir -p $(@D)
	c++ $(FLAGS) $(TUNING) -MD -MP -c -o $@ $<

$(OBJECTS)/flags: always
	echo '$(FLAGS)' | cmp -s - $@ || echo '$(FLAGS)' > $@

-include $(wildcard $(OBJECTS)/*.d $(OBJECTS)/*/*.d)
