// main for a program in Rust. For each line of input, it runs that many passes and prints the
// checksum of the last.

struct Random(u64);

#[allow(dead_code)]
impl Random {
    fn new() -> Self {
        Random(88172645463325252)
    }

    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }
}

fn main() {
    let mut data = prepare();
    for line in std::io::stdin().lines() {
        let mut checksum = 0;
        for _ in 0..line.unwrap().parse().unwrap() {
            checksum = std::hint::black_box(pass(std::hint::black_box(&mut data)));
        }
        println!("{checksum}");
    }
    std::process::exit(0); // Dropping a long list would overflow the stack.
}
