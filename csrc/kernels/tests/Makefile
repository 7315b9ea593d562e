# What tools/check-kernels builds into OUT. Run it from csrc/kernels; TORCH is torch's folder.
.SUFFIXES:
ARM_CXX ?= aarch64-linux-gnu-g++
TIDY ?= clang-tidy

# The library's own flags, and a variable with those of each instruction set.
include $(OUT)/flags.mk
FLAGS = $(filter-out -O2 -fPIC -fvisibility=hidden,$(LIBRARY)) -Werror
# With forced inlining, a sanitizing compiler would take minutes.
QUICK = -Dflatten=noinline -Dalways_inline=noinline
SANITIZED = -Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all $(QUICK)
EMULATED = -DJITQUANT_EMULATED -DSIMDE_NO_INLINE -Wno-psabi

X86_SETS = PLAIN AVX2 AVX_VNNI AVX512_VNNI AMX
TEST = $(patsubst %.cpp,%.o,$(wildcard layers/*.cpp tests/*.cpp))

all: tidy clang $(OUT)/x86/test $(OUT)/arm/test

# The x86 test is sanitized, and emulates all that lies beyond AVX2.
$(OUT)/x86/%: COMPILE = $(CXX) $(FLAGS) $(SANITIZED) $(EMULATED)
$(OUT)/x86/sets/A%.o: SET_FLAGS = $(AVX2)
$(OUT)/x86/test: $(addprefix $(OUT)/x86/,$(TEST) $(X86_SETS:%=sets/%.o))

# The Arm test runs under qemu, with NEON compiled as it ships.
$(OUT)/arm/%: COMPILE = $(ARM_CXX) $(FLAGS) -static
$(OUT)/arm/sets/PLAIN.o: SET_FLAGS = $(QUICK)
$(OUT)/arm/sets/NEON_DOT.o: SET_FLAGS = -O2 $(NEON_DOT)
$(OUT)/arm/test: $(addprefix $(OUT)/arm/,$(TEST) sets/PLAIN.o sets/NEON_DOT.o)

# clang-tidy shows that Clang takes the rest, but does not look into assembly.
$(OUT)/clang/%: COMPILE = clang++ $(FLAGS) $(QUICK)
$(OUT)/clang/sets/%.o: SET_FLAGS = $($*)
clang: $(X86_SETS:%=$(OUT)/clang/sets/%.o)

define rules
$(OUT)/$1/test:
	$$(COMPILE) -pthread $$^ -o $$@
$(OUT)/$1/sets/%.o: compute/kernels.cpp
	@mkdir -p $$(@D)
	$$(COMPILE) $$(SET_FLAGS) -DJITQUANT_SET_$$* -MMD -c $$< -o $$@
$(OUT)/$1/%.o: %.cpp
	@mkdir -p $$(@D)
	$$(COMPILE) -MMD -c $$< -o $$@
endef
$(foreach build,x86 arm clang,$(eval $(call rules,$(build))))
-include $(wildcard $(OUT)/*/*/*.d)

TIDIED_FILES = $(addprefix tidy/,$(wildcard layers/*.cpp ops/*.cpp))
TIDIED_SETS = $(addprefix tidy/,PLAIN AVX2 AMX NEON_DOT)
tidy: $(TIDIED_FILES) $(TIDIED_SETS)
$(TIDIED_FILES): tidy/%:
	$(TIDY) --quiet $* -- $(FLAGS) -isystem $(TORCH)/include
tidy/NEON_DOT: TARGET = --target=aarch64-linux-gnu
$(TIDIED_SETS): tidy/%:
	$(TIDY) --quiet compute/kernels.cpp -- $(FLAGS) $(TARGET) $($*) -DJITQUANT_SET_$*
