/* Limited by the latency of floating-point arithmetic. */
#include "../driver.h"

static uint8_t image[300][400];

static void prepare(void) {}

static uint64_t pass(void)
{
	for (int row = 0; row < 300; row++)
		for (int column = 0; column < 400; column++) {
			double x = 0, y = 0, next;
			int steps = 0;

			for (; steps < 255 && x * x + y * y < 4; steps++, x = next) {
				next = x * x - y * y + column / 133.0 - 2;
				y = 2 * x * y + row / 150.0 - 1;
			}
			image[row][column] = steps;
		}
	return image[next_random() % 300][200];
}
