package rsocket_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func TestHTTPRunsOverRDMA(t *testing.T) {
	for _, proto := range []string{"HTTP/1.1", "HTTP/2.0"} {
		t.Run(proto, func(t *testing.T) {
			server := &httptest.Server{Listener: listen(t, calm), EnableHTTP2: true, Config: &http.Server{
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body) // the client sees if it is short
					_, _ = w.Write(body)
				}),
			}}
			if proto == "HTTP/1.1" {
				server.Start()
			} else {
				server.StartTLS()
			}
			defer server.Close()
			client := server.Client()
			transport := client.Transport.(*http.Transport)
			transport.DialContext = calm.DialContext
			if transport.TLSClientConfig != nil {
				transport.TLSClientConfig.ServerName = "example.com" // as in the test server's certificate
			}
			var requests errgroup.Group
			requests.SetLimit(3)
			for i := range scaled(20, 6) {
				requests.Go(func() error { return post(client, server.URL, proto, noise(i*i*6007)) })
			}
			require.NoError(t, requests.Wait())
		})
	}
}

func post(client *http.Client, url, proto string, body []byte) error {
	response, err := client.Post(url, "application/octet-stream", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	got, err := io.ReadAll(response.Body)
	if err == nil && (response.Proto != proto || !bytes.Equal(got, body)) {
		return fmt.Errorf("%d bytes were answered by %d others, in %s", len(body), len(got), response.Proto)
	}
	return err
}
