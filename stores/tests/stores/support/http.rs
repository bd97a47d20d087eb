//! An HTTP server on loopback that answers as a test tells it to.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use url::Url;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) url: Url,
    /// By lower-case name.
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: Vec<u8>,
}

impl Request {
    pub(crate) fn parameter(&self, name: &str) -> Option<String> {
        self.url.query_pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into_owned())
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    /// Sends these bytes, and closes the connection.
    Raw(String),
    Hang,
}

impl Reply {
    pub(crate) fn new(status: u16, body: &str) -> Self {
        Self::with_header(status, "Content-Type: application/json", body)
    }

    pub(crate) fn with_header(status: u16, header: &str, body: &str) -> Self {
        let length = body.len();
        Self::Raw(format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{header}\r\n\r\n{body}"
        ))
    }

    pub(crate) fn lost() -> Self {
        Self::Raw(String::new())
    }
}

pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) async fn start(answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let (requests, answer) = (server.requests.clone(), Arc::new(Mutex::new(answer)));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (requests, answer) = (requests.clone(), answer.clone());
                tokio::spawn(async move {
                    let mut socket = BufReader::new(socket);
                    let request = read_request(&mut socket).await?;
                    let reply = answer.lock()(&request);
                    requests.lock().push(request);
                    match reply {
                        Reply::Raw(bytes) => socket.write_all(bytes.as_bytes()).await,
                        Reply::Hang => std::future::pending().await,
                    }
                });
            }
        });
        server
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }
}

async fn read_request(socket: &mut BufReader<TcpStream>) -> io::Result<Request> {
    let first = read_line(socket).await?;
    let words: Vec<_> = first.split(' ').collect();
    let mut headers = HashMap::new();
    while let Some((name, value)) = read_line(socket).await?.split_once(": ") {
        headers.insert(name.to_lowercase(), value.to_owned());
    }
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    socket.read_exact(&mut body).await?;
    let mut more_chunks = headers.contains_key("transfer-encoding");
    while more_chunks {
        let length = u64::from_str_radix(&read_line(socket).await?, 16).unwrap();
        socket.take(length).read_to_end(&mut body).await?;
        read_line(socket).await?;
        more_chunks = length > 0;
    }
    let url = format!("http://{}{}", headers["host"], words[1]).parse().unwrap();
    Ok(Request { method: words[0].to_owned(), url, headers, body })
}

async fn read_line(socket: &mut BufReader<TcpStream>) -> io::Result<String> {
    socket.lines().next_line().await?.ok_or(io::ErrorKind::UnexpectedEof.into())
}
