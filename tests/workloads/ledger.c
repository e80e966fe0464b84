/* ledger SECONDS: walks a shuffled list of orders and looks up their accounts, from two callers. */
#include <stdlib.h>
#include <time.h>

enum { ORDERS = 1 << 20, ACCOUNTS = 1 << 21, BATCH = 50000 };

struct account {
	long balance, limit;
	char name[48];
};

struct order {
	struct order *next;
	long cents;
	unsigned account;
	char note[108];
};

static struct account *accounts;
static struct order *cursor;
static volatile long sink;

static inline struct order *next_order(struct order *order)
{
	return order->next; /* the list's line */
}

__attribute__((noipa)) static struct order *skip_orders(struct order *order, int count)
{
	while (count--)
		order = next_order(order);
	return order;
}

__attribute__((noipa)) static long total_balance(unsigned seed, int count)
{
	long total = 0;

	while (count--) {
		seed = seed * 1664525 + 1013904223;
		total += accounts[(seed >> 8) % ACCOUNTS].balance;
	}
	return total;
}

__attribute__((noipa)) static void settle(void)
{
	cursor = skip_orders(cursor, 2 * BATCH); /* the call's line */
	sink = total_balance(cursor->account, 8 * BATCH);
}

__attribute__((noipa)) static void audit(void)
{
	cursor = skip_orders(cursor, BATCH);
	sink = cursor->cents;
}

__attribute__((noipa)) static void load_orders(void)
{
	struct order *orders = calloc(ORDERS, sizeof(*orders));

	accounts = calloc(ACCOUNTS, sizeof(*accounts));
	for (unsigned n = 0; n < ACCOUNTS; n += 32)
		accounts[n].limit = n;
	/* A full-period generator links all the orders into one cycle. */
	for (unsigned n = 0; n < ORDERS; n++) {
		orders[n].next = &orders[(n * 1664525 + 1013904223) % ORDERS];
		orders[n].account = n;
	}
	cursor = orders;
}

int main(int argc, char **argv)
{
	load_orders();
	for (clock_t end = clock() + (argc > 1 ? atof(argv[1]) : 1) * CLOCKS_PER_SEC; clock() < end;) {
		settle();
		audit();
	}
}
