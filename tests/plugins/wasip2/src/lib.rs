//! A dataset that uses `std` for files, time and output, as one built for `wasm32-wasip2` may. It
//! prints what the sandbox lets it do.

use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// A folder of files, each with one number.
    path: String,
    /// A port of the loopback address to call.
    port: Option<u16>,
}

struct Numbers(Vec<f32>);

impl Dataset for Numbers {
    type Config = Config;

    fn build_index(Config { path, port }: Config, _role: &Role) -> Result<()> {
        let began = Instant::now();
        thread::sleep(Duration::from_millis(30));
        println!("slept {} ms", began.elapsed().as_millis());
        println!("second {}", SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
        println!("{} variables, {} arguments", env::vars().count(), env::args().count());
        println!("write: {:?}", fs::write(format!("{path}/new"), "1").map_err(|it| it.kind()));
        println!(
            "parent: {:?}",
            fs::read_dir(format!("{path}/..")).map(drop).map_err(|it| it.kind())
        );
        if let Some(port) = port {
            let address = ("127.0.0.1", port);
            println!("tcp: {:?}", TcpStream::connect(address).map(drop).map_err(|it| it.kind()));
            println!("udp: {:?}", UdpSocket::bind(address).map(drop).map_err(|it| it.kind()));
        }
        Ok(())
    }

    fn open(config: Config, _role: &Role) -> Result<Self> {
        let numbers = fs::read_dir(config.path)?
            .map(|entry| Ok(fs::read_to_string(entry?.path())?.trim().parse()?));
        numbers.collect::<Result<_>>().map(Self)
    }

    fn describe(&self) -> Result<Description> {
        let fields = ["input", "target"].map(|name| Field::tensor(name, DType::Float32, &[1]));
        Ok(Description { length: self.0.len() as u64, fields: fields.into() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let x = self.0[index as usize];
        let [input, target] = [x, 2.0 * x].map(|value| Tensor::vector(vec![value]));
        Ok(Sample::default().with("input", input).with("target", target))
    }
}

dataset!(Numbers);
