//! Prints what saved runs show: `cargo run -p truexec-report --example explain -- trtexec.log`.

use truexec_report::{Explanation, Render, Saved};

fn main() -> anyhow::Result<()> {
    let saved = Saved::read(std::env::args_os().skip(1))?;
    print!("{}", Explanation::of_saved(saved).text());
    Ok(())
}
