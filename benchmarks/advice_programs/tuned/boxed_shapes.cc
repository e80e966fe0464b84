// Sums the areas of rectangles that are held by pointer, and were shuffled after their allocation.
// expect remedy: by value
#include <memory>
#include <vector>

#include "../driver.h"

struct Rectangle {
	uint32_t x, y, width, height;
};

#if AFTER
static std::vector<Rectangle> shapes;
#else
static std::vector<std::unique_ptr<Rectangle>> shapes;
#endif

static void prepare()
{
	for (uint32_t i = 0; i < 4'000'000; i++) {
#if AFTER
		shapes.push_back({i, i, i % 50, i % 30});
#else
		shapes.emplace_back(new Rectangle{i, i, i % 50, i % 30});
#endif
		std::swap(shapes[i], shapes[next_random() % (i + 1)]);
	}
}

static uint64_t pass()
{
	uint64_t area = 0;
	for (const auto &shape : shapes)
#if AFTER
		area += shape.width * shape.height + (shape.x ^ shape.y);
#else
		area += shape->width * shape->height + (shape->x ^ shape->y); // expect: pointer_chasing
#endif
	return area;
}
