//! A dataset that reads an SQLite database in place, through C and `std::fs`.

use rusqlite::{Connection, OpenFlags};
use trainer_sdk::prelude::*;

#[cfg(not(all(authors_flag, target_feature = "simd128")))]
compile_error!("the author's flags and the build's own must both hold");

#[derive(Deserialize, JsonSchema)]
struct Config {
    path: String,
}

struct Points(Connection);

impl Dataset for Points {
    type Config = Config;

    fn open(Config { path }: Config, _role: &Role) -> Result<Self> {
        ensure!(std::fs::metadata(&path)?.len() > 0, "{path} is empty");
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        Ok(Self(Connection::open_with_flags(format!("file:{path}?immutable=1"), flags)?))
    }

    fn describe(&self) -> Result<Description> {
        let length: u32 = self.0.query_row("select count(*) from points", (), |row| row.get(0))?;
        let target = Field::class("target", vec!["inside".into(), "outside".into()]);
        let fields = vec![Field::tensor("input", DType::Float32, &[2]), target];
        Ok(Description { length: length.into(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let query = "select x, y, label = 'outside' from points where rowid = ?";
        let (x, y, class): (f32, f32, i64) =
            self.0.query_row(query, [index as i64 + 1], |row| row.try_into())?;
        let sample = Sample::default().with("input", Tensor::vector(vec![x, y]));
        Ok(sample.with("target", Tensor::scalar(class)))
    }
}

dataset!(Points);
