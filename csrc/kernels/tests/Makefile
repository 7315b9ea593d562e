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

X86_ISAS = PLAIN AVX2 AVX_VNNI AVX512_VNNI AMX
TEST = $(patsubst %.cpp,%.o,$(wildcard layers/*.cpp tests/*.cpp))

all: tidy clang $(OUT)/x86/test $(OUT)/arm/test

# The x86 test is sanitized, and emulates all that lies beyond AVX2.
$(OUT)/x86/%: COMPILE = $(CXX) $(FLAGS) $(SANITIZED) $(EMULATED)
$(OUT)/x86/isas/A%.o: ISA_FLAGS = $(AVX2)
$(OUT)/x86/test: $(addprefix $(OUT)/x86/,$(TEST) $(X86_ISAS:%=isas/%.o))

# The Arm test runs under qemu, with NEON compiled as it ships.
$(OUT)/arm/%: COMPILE = $(ARM_CXX) $(FLAGS) -static
$(OUT)/arm/isas/PLAIN.o: ISA_FLAGS = $(QUICK)
$(OUT)/arm/isas/NEON_DOT.o: ISA_FLAGS = -O2 $(NEON_DOT)
$(OUT)/arm/test: $(addprefix $(OUT)/arm/,$(TEST) isas/PLAIN.o isas/NEON_DOT.o)

# clang-tidy shows that Clang takes the rest, but does not look into assembly.
$(OUT)/clang/%: COMPILE = clang++ $(FLAGS) $(QUICK)
$(OUT)/clang/isas/%.o: ISA_FLAGS = $($*)
clang: $(X86_ISAS:%=$(OUT)/clang/isas/%.o)

define rules
$(OUT)/$1/test:
	$$(COMPILE) -pthread $$^ -o $$@
$(OUT)/$1/isas/%.o: compute/kernels.cpp
	@mkdir -p $$(@D)
	$$(COMPILE) $$(ISA_FLAGS) -DJITQUANT_ISA_$$* -MMD -c $$< -o $$@
$(OUT)/$1/%.o: %.cpp
	@mkdir -p $$(@D)
	$$(COMPILE) -MMD -c $$< -o $$@
endef
$(foreach build,x86 arm clang,$(eval $(call rules,$(build))))
-include $(wildcard $(OUT)/*/*/*.d)

TIDIED_FILES = $(addprefix tidy/,$(wildcard layers/*.cpp ops/*.cpp))
TIDIED_ISAS = $(addprefix tidy/,PLAIN AVX2 AMX NEON_DOT)
tidy: $(TIDIED_FILES) $(TIDIED_ISAS)
$(TIDIED_FILES): tidy/%:
	$(TIDY) --quiet $* -- $(FLAGS) -isystem $(TORCH)/include
tidy/NEON_DOT: TARGET = --target=aarch64-linux-gnu
$(TIDIED_ISAS): tidy/%:
	$(TIDY) --quiet compute/kernels.cpp -- $(FLAGS) $(TARGET) $($*) -DJITQUANT_ISA_$*
