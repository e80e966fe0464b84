/* Allocates a buffer for each frame. It is so large that malloc maps and unmaps it every time. */
#include "../driver.h"

#define PIXELS (10 << 20)

static void prepare(void) {}

__attribute__((noinline)) static uint64_t render(uint32_t *frame, uint32_t seed)
{
	for (uint32_t i = 0; i < PIXELS; i++)
		frame[i] = i * seed; // expect: fault_churn
	return frame[seed % PIXELS];
}

static uint64_t pass(void)
{
	static uint32_t *frame;

	if (!AFTER || !frame) {
		free(frame);
		frame = malloc(PIXELS * sizeof(*frame));
	}
	return render(frame, next_random());
}
