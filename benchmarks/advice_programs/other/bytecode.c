/* An interpreter that is limited by indirect branches. Its tables fit the L1 cache. */
#include "../driver.h"

static uint8_t code[20000];
static uint64_t registers[16];

static void prepare(void)
{
	for (size_t i = 0; i < sizeof(code); i++)
		code[i] = next_random();
}

static uint64_t pass(void)
{
	for (int run = 0; run < 200; run++)
		for (size_t pc = 0; pc < sizeof(code); pc++) {
			uint64_t *target = &registers[code[pc] >> 4];

			switch (code[pc] & 7) {
			case 0: *target += pc; break;
			case 1: *target ^= registers[*target & 15]; break;
			case 2: *target *= 3; break;
			case 3: *target >>= 1; break;
			case 4: pc += *target & 1; break;
			case 5: *target -= registers[0]; break;
			default: *target = ~*target;
			}
		}
	return registers[3];
}
