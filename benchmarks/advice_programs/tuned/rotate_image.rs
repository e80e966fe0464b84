// Transposes an image whose rows are separate vectors.
// expect remedy: in tiles
include!("../driver.rs");

const SIZE: usize = 4000;
type Image = Vec<Vec<u32>>;

fn prepare() -> (Image, Image) {
    let row = |y| (0..SIZE).map(|x| (x * y) as u32).collect();
    ((0..SIZE).map(row).collect(), vec![vec![1; SIZE]; SIZE])
}

#[inline(never)]
fn pass((source, rotated): &mut (Image, Image)) -> u64 {
    let size = source.len();
    let tile = if cfg!(after) { 32 } else { size };
    for top in (0..size).step_by(tile) {
        for left in (0..size).step_by(tile) {
            for y in top..size.min(top + tile) {
                for x in left..size.min(left + tile) {
                    rotated[x][y] = source[y][x]; // expect: sparse_lines
                }
            }
        }
    }
    rotated[5][9].into()
}
