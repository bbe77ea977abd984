# The unit test runs natively. `trainer plugin build` makes the plugin.

CFLAGS ?= -O2 -g -Wall -Wextra

.PHONY: test clean

test: target/test
	target/test

target/test: test.c $(wildcard src/*.h)
	mkdir -p target
	$(CC) $(CFLAGS) -UNDEBUG -I src test.c -o $@ -lm

clean:
	rm -rf target
