/* Limited by mispredicted branches, while it streams through 16 MB of text. */
#include "../driver.h"

static char text[16 << 20];

static void prepare(void)
{
	for (size_t i = 0; i < sizeof(text) - 1; i++)
		text[i] = "ab 1,x9 "[next_random() % 8];
}

static uint64_t pass(void)
{
	uint64_t tokens = 0, number = 0;

	for (const char *at = text; *at; tokens++)
		if (*at >= 'a')
			while (*at >= 'a')
				at++;
		else if (*at >= '0')
			while (*at >= '0' && *at <= '9')
				number = number * 10 + *at++ - '0';
		else
			at++;
	return tokens + number;
}
