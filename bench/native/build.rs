//! Hands on the plugin's source without its module comment, which `include!` refuses. Its type is
//! private, so it cannot be linked to.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const SOURCE: &str = "../../plugins/datasets/synthetic/src/lib.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let source = fs::read_to_string(SOURCE)?.replace("//!", "//");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("plugin.rs"), source)?)
}
