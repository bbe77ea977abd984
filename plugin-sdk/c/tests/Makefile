CFLAGS ?= -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
SOURCES = test.c ../base.c ../config.c ../json.c ../keyed.c

# The program is built outside the tree, and removed.
.PHONY: test
test:
	program=$$(mktemp) && trap 'rm -f "$$program"' EXIT && \
	$(CC) $(CFLAGS) $(SOURCES) -o "$$program" -lm && "$$program"
