//! One request to the hub, which waits as long as the hub asks it to.

use std::time::Duration;

use trainer_base::Limits;
use trainer_base::limits::Time;
use trainer_base::watch::blocking;
use trainer_core::{Error, Result, bail, ensure};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::token;

#[derive(Clone, Copy, PartialEq)]
pub enum Want {
    /// Those of the first answer, even if it is a redirect or says that there is no such file.
    Headers,
    /// The body, from this byte on. The status says whether the server has obliged.
    From(u64),
}

pub fn request(url: &str, want: Want, limits: &Limits) -> Result<Response<Body>> {
    let mut waited = Duration::ZERO;
    loop {
        let response = send(url, want, limits.io)?;
        match (response.status().as_u16(), pause_asked(&response)) {
            (..=399, _) => return Ok(response),
            (404, _) if want == Want::Headers => return Ok(response),
            (416, _) if matches!(want, Want::From(1..)) => return Ok(response),
            (429 | 503, Some(pause)) => {
                waited = waited.saturating_add(pause);
                let (asked, total, most) = (Time(pause), Time(waited), limits.startup);
                ensure!(
                    waited <= most.0,
                    key = "limits.startup",
                    "{url} asks for a wait of {total} in all, and {most} is allowed (limits.startup)"
                );
                tracing::info!("the hub is busy, and asks for a wait of {asked}");
                std::thread::sleep(pause);
            }
            (401 | 403, _) => bail!(
                "{url} is refused; check the name, and set HF_TOKEN if the model is private or gated"
            ),
            _ => bail!("{url} answers {}", response.status()),
        }
    }
}

/// By `Retry-After`, or by the hub's own `RateLimit: "api";r=0;t=55`.
fn pause_asked(response: &Response<Body>) -> Option<Duration> {
    let header = |name: &str| response.headers().get(name)?.to_str().ok();
    let until_reset =
        || header("ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t="));
    let seconds: u64 = header("retry-after").or_else(until_reset)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.max(1)))
}

/// The token goes to the hub alone: it is dropped at any redirect to another host.
fn send(url: &str, want: Want, io: Time) -> Result<Response<Body>> {
    let agent: Agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .max_redirects(if want == Want::Headers { 0 } else { 10 })
        .http_status_as_error(false)
        .user_agent(concat!("trainer/", env!("CARGO_PKG_VERSION")))
        .build()
        .into();
    let response = blocking(format!("waiting for {url}"), io, || {
        let request = match want {
            Want::Headers => agent.head(url),
            Want::From(0) => agent.get(url),
            Want::From(first) => agent.get(url).header("range", format!("bytes={first}-")),
        };
        token()
            .iter()
            .fold(request, |it, token| it.header("authorization", format!("Bearer {token}")))
            .call()
    });
    response.map_err(|error| Error::from(error).at(url))
}
