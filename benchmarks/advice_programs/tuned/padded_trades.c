/* Scans trades whose members are declared in an order that makes them nearly half padding. */
#include "../driver.h"

#define COUNT 5000000

struct trade {
#if AFTER
	int64_t price, quantity, fee;
	uint16_t venue;
	uint8_t side, settled, flagged;
#else
	uint8_t side;
	int64_t price;
	uint8_t settled;
	int64_t quantity;
	uint16_t venue;
	int64_t fee;
	uint8_t flagged;
#endif
};

static struct trade *trades;

static void prepare(void)
{
	trades = malloc(COUNT * sizeof(*trades));
	for (int i = 0; i < COUNT; i++)
		trades[i] = (struct trade){.side = i & 1, .price = i, .quantity = 3, .venue = i % 9};
}

static uint64_t pass(void)
{
	uint64_t total = 0;

	for (const struct trade *t = trades; t < trades + COUNT; t++) {
		total += t->price * t->quantity + t->fee; // expect: struct_padding
		total += t->side + t->settled + t->venue + t->flagged; // expect: struct_padding
	}
	return total;
}
